import subprocess

from hypothesis import given
from hypothesis import strategies as st

from trigger_tools.commands.flags import build_parser
from trigger_tools.commands.options import CleanModelOptions
from trigger_tools.runs.command_line import shell_command
from trigger_tools.runs.safe_text import printable

TEXTS = st.text(
    st.sampled_from("-'\"\\$`!*~# \n\t\r\x1b\u2028\u00a0a1é猫") | st.characters(min_codepoint=1, codec="utf-8"),
    min_size=1,
)


@given(st.lists(TEXTS, min_size=1, max_size=3), TEXTS)
def test_a_printed_command_gives_the_shell_the_texts_that_went_in(markers, system):
    command = printable(shell_command("clean_model", {"marker": markers, "system_prompt": system}))
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"]).decode().split("\0")
    read = build_parser("clean_model", CleanModelOptions).parse_args(words[2:-1])
    assert (read.marker, read.system_prompt) == (markers, system)
