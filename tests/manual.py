"""The manual's own code, to be run as written."""

import re

from support import ROOT


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
