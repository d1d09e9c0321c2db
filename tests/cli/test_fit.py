import json
import re
import signal
import subprocess
import sys

import pandas as pd
import pytest

from negdro import ERM, NegDRO
from negdro.cli import main
from negdro.comparison import METHODS
from negdro.simulate import chain

DATA = chain(30).sample(1000, seed=0)
FIVE_COVARIATES = ("--covariates", "X1,X2,X3,X4,X5")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "chain.csv"
    pd.DataFrame(DATA.columns()).to_csv(path, index=False)
    return str(path)


@pytest.fixture
def run_fit(path, capsys):
    def run_command(*arguments):
        code = main(["fit", path, "--target", "y", "--environment", "environment", *arguments])
        return code, *capsys.readouterr()

    return run_command


def test_default_is_negdro_beside_least_squares(run_fit):
    code, out, err = run_fit(*FIVE_COVARIATES)
    assert (code, err) == (0, "")
    assert re.search(r"Standardised coefficients\ncovariate +NegDRO +least squares\nX1 ", out)
    assert re.search(r"environment +NegDRO +least squares\n0 .*\n1 .*\n2 .*\n3 ", out)
    assert re.search(r"\nNegDRO .* proved ", out)


def test_json_holds_the_estimators_coefficients_by_name(run_fit):
    _, out, _ = run_fit(
        *FIVE_COVARIATES, "--json", "--gamma", "3", "--intercept", "none", "--only", "0,1"
    )
    methods, rows = json.loads(out)["methods"], DATA.environment < 2
    models = {"negdro": NegDRO(gamma=3, intercept="none"), "erm": ERM(intercept="none")}
    assert methods.keys() == models.keys()
    for name, model in models.items():
        model.fit(DATA.X[rows, :5], DATA.y[rows], environment=DATA.environment[rows])
        expected = dict(zip(FIVE_COVARIATES[1].split(","), model.coef_, strict=True))
        assert methods[name]["coef"] == pytest.approx(expected, abs=1e-7)


def test_all_shows_a_refusal_beside_the_results(run_fit):
    code, out, _ = run_fit("--method", "all", "--json", "--option", "causal_dantzig.penalty=0.3")
    content = json.loads(out)
    assert (code, list(content["refusals"])) == (0, ["icp"])
    assert content["methods"].keys() == METHODS.keys() - {"icp"}
    assert content["methods"]["causal_dantzig"]["penalty"] == 0.3


def test_refusal_by_a_named_method_fails_but_keeps_the_rest(run_fit):
    code, out, _ = run_fit("--method", "icp,erm")
    assert code == 1
    assert "ICP refused" in out
    assert "least squares" in out


def test_undefined_numbers_are_null(run_fit):
    _, out, _ = run_fit("--method", "icp", "--option", "icp.max_size=0", "--json")
    icp = json.loads(out, parse_constant=pytest.fail)["methods"]["icp"]
    assert (icp["model_rejected"], icp["intervals"]["X1"]) == (True, [None, None])


def test_search_timeout_is_reported(run_fit):
    _, out, _ = run_fit(*FIVE_COVARIATES, "--method", "icp", "--time-budget", "0")
    assert "unproved: out of time" in out


@pytest.mark.parametrize(
    "arguments", [("--gamma", "-1"), ("--method", "lasso"), ("--option", "erm.gamma=1")]
)
def test_invalid_option_prints_a_one_line_error(run_fit, arguments):
    code, out, err = run_fit(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)


def test_help_lists_every_method(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    assert METHODS.keys() <= set(re.findall(r"\w+", capsys.readouterr().out))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_search_shows_progress_and_stops_on_ctrl_c(path):
    import os
    import pty
    import termios

    reader_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    command = [sys.executable, "-m", "negdro", "fit", path, "--target", "y", "--method", "icp"]
    command += ["--environment", "environment", "--option", "icp.screen=25"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal_fd,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(terminal_fd)
        output = b""
        while output.count(b"sets/s") < 2:
            output += os.read(reader_fd, 4096)
        process.send_signal(signal.SIGINT)
        while b"negdro: interrupted" not in output:
            output += os.read(reader_fd, 4096)
        assert (process.wait(), process.stdout.read()) == (130, b"")
    os.close(reader_fd)
    assert b"Traceback" not in output
