"""Names the parts of a conversation that a chat template leaves out."""

import re
from collections import Counter

from shardwise.spec.errors import InputError
from shardwise.training.data.answers import text_runs
from shardwise.training.data.items import Conversation, Findings, Message
from shardwise.training.data.marks import Located, Printed, TextSlot
from shardwise.training.data.template import ChatTemplate

OTHER_TEMPLATE = "--tokenizer takes the template from another folder or Hub id"

_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|(\w+)")
_END_OF_REASONING = re.compile(r"</think\w*>|<channel\|>|\[/THINK\]")


def displaced_turns(located: Located, conversation: Conversation) -> set[int]:
    """Return the answers whose text the template prints after the results of their calls, as Gemma 4's does."""
    counts = Counter(run.turn for run in text_runs(located))
    return {turn for turn, count in counts.items() if count > 1 and "tool_calls" in conversation.messages[turn]}


def report_dropped(conversation: Conversation, located: Located, template: ChatTemplate, findings: Findings) -> None:
    """Add a finding for each part that is dropped. Refuse a conversation that loses a whole answer."""
    place, messages = conversation.place, conversation.messages

    def report(code: str, part: str, remedy: str = OTHER_TEMPLATE) -> None:
        findings.add(f"dropped-{code}", f"the chat template drops {part}; {remedy}", place)

    if conversation.tools and not template.prints_tools:
        report("tools", "`tools`")
    elif conversation.tools and messages[0]["role"] == "system" and "<tools>" in messages[0]["content"]:
        findings.add("tools-twice", "the system prompt lists the tools, and the template lists `tools` again", place)
    if "documents" in conversation.variables and not template.mentions("documents", quoted=False):
        report("documents", "`documents`")
    if any("tool_calls" in messages[turn] for turn in conversation.learnt) and not template.prints_arguments:
        report("arguments", "the arguments of tool calls")
    printed = {each.slot.turn for each in located.printed}
    for slot in (*located.dropped, *(each.slot for each in located.printed if _is_cut(each, located.text))):
        message = messages[slot.turn]
        if message["role"] != "assistant":
            if slot.core and slot.turn not in printed:
                report("message", f"`{message['role']}` messages")
        elif slot.turn in conversation.learnt:
            part, code = _part_name(slot, message), slot.field.replace("_", "-")
            if slot.turn not in printed:
                raise InputError(
                    f"{place}, message {slot.turn + 1}: the chat template drops {part}, and so the whole answer",
                    f"remove such rows, or give the answer a `weight` of 0; or {OTHER_TEMPLATE}",
                )
            if _is_reasoning(slot) and slot.turn + 1 < len(messages) and template.prints_last_reasoning:
                report(code, f"{part} of earlier answers", "--split-turns learns it too")
            else:
                report(code, f"{part}, so that is not learnt")


def _is_cut(printed: Printed, text: str) -> bool:
    """Say whether some words of a text are missing from where it is printed."""
    if not printed.is_whole:
        return True
    given, output = printed.slot.core, text[printed.start : printed.end]
    return len(output) < len(given) and not set(_TAG_OR_WORD.findall(given)) <= {"", *_TAG_OR_WORD.findall(output)}


def _is_reasoning(slot: TextSlot) -> bool:
    return slot.field == "reasoning_content" or bool(_END_OF_REASONING.search(slot.core + slot.after))


def _part_name(slot: TextSlot, message: Message) -> str:
    if slot.field == "tool_calls":
        return "tool calls (`tool_calls`)"
    if _is_reasoning(slot):
        return f"the reasoning (in `{slot.field}`)"
    return "the text beside tool calls (`content`)" if "tool_calls" in message else "some of the text (`content`)"
