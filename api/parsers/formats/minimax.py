"""MiniMax-M2 to M2.7."""

from podserve.api.parsers.json_tool_format import CallSyntax
from podserve.api.parsers.xml_tool_format import ArgumentTags, XmlToolFormat


class MiniMaxTools(XmlToolFormat):
    template_signs = ("<minimax:tool_call>",)
    syntax = CallSyntax(
        first='<minimax:tool_call>\n<invoke name="',
        later='<invoke name="',
        middle='">\n',
        tail="</invoke>\n",
        last="</minimax:tool_call>",
    )
    tags = ArgumentTags('<parameter name="', '">', "</parameter>\n")
