"""A tool, as a user of verl writes one."""

from verl.tools.function_tool import function_tool


@function_tool("seven")
def seven() -> str:
    """Gives a digit."""
    return "7"
