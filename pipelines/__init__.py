"""The command line, and the stages that it runs."""
