# @package _global_
# The defaults, and the tasks, are sized for two CPU cores.
{}
