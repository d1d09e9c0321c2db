"""Run the examples in docs/data.md. A `text` block is the output of the block before it."""

import shlex

from negdro.cli import main


def test_examples_print_the_documented_output(manual_blocks, capsys):
    namespace, output = {}, ""
    for language, code in manual_blocks:
        if language == "text":
            assert output == code
        elif language == "sh":
            for line in code.splitlines():
                assert main(shlex.split(line)[1:]) == 0
        elif "dask" not in code and "pyspark" not in code:  # test_distributed.py runs those
            exec(code, namespace)
        output = capsys.readouterr().out
    assert {"python", "sh", "text"} == {language for language, _ in manual_blocks}
