"""Lists the packages. `configs/` ships inside `gatework`, where its name clashes with no other."""

from setuptools import find_namespace_packages, find_packages, setup

code = find_packages(include=["convs2s*", "gatework*", "skim*", "vmoe_jax*"])
configs = find_namespace_packages(include=["configs", "configs.*"], exclude=["*.__pycache__"])
setup(
    packages=code + [f"gatework.{name}" for name in configs],
    package_dir={"gatework.configs": "configs"},
)
