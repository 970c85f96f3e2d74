"""Third-party simulators with unchanged physics, wrapped as latentcbf tasks.

Importing a module registers its environment as `benchmark/<module name>-v0`. Each module defines `careless_policy`,
the nominal policy to filter, and `reference_policy`, a safe controller. Both read only `observation["state"]`.
"""
