"""Scripted replies in Qwen's formats, and the environment that one of them calls."""

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=look>\n<parameter=shelf>\n3\n</parameter>\n</function>\n</tool_call>"
THINKS = "<think>\nmaybe 5\n</think>\n\n"
END = "<|im_end|>"


class Pantry:
    def reset(self, **row):
        self.looked = []
        return "Count the jars"

    def look(self, shelf: int) -> list:
        """Looks at a shelf.

        Args:
            shelf: Its number.
        """
        self.looked.append(shelf)
        return [{"type": "text", "text": "Four jars."}]

    def __eq__(self, other):
        return self.looked == other.looked


LOOKS = [f"Look first.\n</think>\n\n{XML_CALL}{END}", f"So four.\n</think>\n\n4{END}"]
