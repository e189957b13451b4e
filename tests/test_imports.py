"""What makes the libraries cheaper to import. Each case needs a process that has not imported them."""

import subprocess
import sys

SCAN = """
import sys
from pathlib import Path
from stepwell.imports import scan_transformers_once

sys.modules["torch"] = None
if sys.argv[1] == "short":
    scan_transformers_once()
read = []
sys.addaudithook(lambda event, args: event == "open" and read.append(Path(str(args[0])).name))
import transformers.models

print(read.count("modeling_llama.py"))
for package in (transformers, transformers.models):
    print(sorted(package.__all__), sorted(package._object_missing_backend))
"""

HIDING = """
import sys
from stepwell.imports import declare_no_users_code, without_data_libraries

with without_data_libraries():
    import pyarrow  # the user's code may want it

declare_no_users_code()
with without_data_libraries():
    import prefect.cache_policies
assert not {"pandas", "scipy"} & sys.modules.keys() and sys.modules["pyarrow"] is pyarrow
import pandas
"""


def run(*words):
    return subprocess.check_output([sys.executable, "-c", *words], text=True).splitlines()


def test_transformers_finds_the_same_exports_in_one_scan():
    (plain_reads, *plain), (reads, *short) = run(SCAN, "plain"), run(SCAN, "short")
    assert (plain_reads, reads) == ("2", "1")
    assert short == plain and all("LlamaForCausalLM" in line for line in plain)


def test_data_libraries_are_hidden_only_for_a_while_and_never_from_a_user_s_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    assert run(HIDING) == []
