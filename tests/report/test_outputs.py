import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import negdro


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("verdict", list(negdro.Verdict))
def test_every_format_reports_the_verdict(results, verdict):
    result = results[verdict]
    assert f"Verdict: {verdict}" in result.summary()
    assert ("not effects" in result.summary()) == (result.scenario is None)
    assert ("directly cause" in result.summary().split("Without")[0]) == (verdict == "identified")
    content = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert (content["verdict"], content["n_rows"]) == (verdict, result.n_rows)
    assert content["selected_coef"] == dict(
        zip(result.covariates, result.selected_coef, strict=True)
    )
    assert content["explanation"][0] in ParsedPage(result._repr_html_()).text
    table = result.table()
    assert tuple(table.index[table["cause"]]) == result.causes
    assert_allclose(table[["lower", "upper"]], result.conf_int())
    assert_allclose(table[["robust_lower", "robust_upper"]], result.conf_int(robust=True))
    assert dict(table["finding"]) == content["findings"] == result.findings
    assert content["scenario"] == result.scenario


def test_page_shows_the_remainder_after_the_verdict(results):
    result = results["rejected"]
    text = " ".join(ParsedPage(result.to_html()).text.split())
    assert text.index("No single answer fits") < text.index(
        "Without environment 2 Causes identified"
    )
    assert "chosen after seeing the data" in text
    assert json.loads(result.to_json())["remainder"]["causes"] == ["X1", "X3"]


def test_a_trial_gets_no_sections_that_would_be_empty():
    rng = np.random.default_rng(0)
    arm = rng.choice(["dummy", "pill"], 200)
    data = {"arm": arm, "pain": rng.normal(size=200) - (arm == "pill")}
    text = ParsedPage(negdro.analyze(data, target="pain", randomized="arm").to_html()).text
    assert "Compared with dummy, arm=pill changes pain by -" in text
    assert [part for part in ("Ruled out", "Misfit", "other causes") if part in text] == []


def test_excluded_columns_precede_the_findings():
    data = negdro.simulate.chain().sample(500, seed=0).columns()
    result = negdro.analyze(data | {"copy": data["X1"]}, target="y", environment="environment")
    for text in (result.summary(), ParsedPage(result.to_html()).text):
        assert text.index("Left out copy") < text.index("Confirmed:")


def test_page_escapes_names_and_has_no_external_resources(results, tmp_path):
    result = results["unsafe_names"]
    result.to_html(tmp_path / "report.html")
    page = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags | ParsedPage(result._repr_html_()).tags
    assert result.covariates[0] in page.text
    assert result.covariates[2] in page.text
    assert not page.links
    assert "img" not in page.tags


def test_summary_and_csv_escape_names(results):
    result = results["unsafe_names"]
    assert "\x1b" not in result.summary()
    assert r"\x1b[31m売上" in result.summary()
    rows = list(csv.DictReader(io.StringIO(result.to_csv())))
    assert rows[1]["covariate"] == "'=HYPERLINK(A1)"
    assert_allclose([float(row["coef"]) for row in rows], result.coef)


@pytest.mark.parametrize("name", ["effects", "environments", "movement", "risks"])
def test_plots_of_a_large_result_have_bounded_ticks_and_limits(results, name):
    ax = Figure().add_subplot()
    assert getattr(negdro.plot, name)(results["large"], ax) is ax
    assert len(ax.get_yticklabels()) <= 25
    assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()


def test_the_path_ends_at_negdros_standardised_coefficients(results):
    result = results["identified"]
    ax = negdro.plot.path(result, Figure().add_subplot())
    ends = {line.get_color(): line.get_ydata()[-1] for line in ax.lines}
    legend = ax.get_legend()
    drawn = {
        text.get_text(): ends[key.get_color()]
        for text, key in zip(legend.get_texts(), legend.get_lines(), strict=True)
    }
    assert_allclose(
        [drawn[name] for name in result.covariates], result.path.coef[-1] * result.scales
    )


def test_the_effects_plot_draws_the_standardised_estimates(results):
    result = results["identified"]
    ax = negdro.plot.effects(result, Figure().add_subplot())
    (line,) = (line for line in ax.lines if line.get_label() == "Causal estimate")
    order = [result.covariates.index(label.get_text()) for label in ax.get_yticklabels()]
    assert_allclose(line.get_xdata(), (result.coef * result.scales)[order])
    assert set(order[:2]) == {0, 2}


@pytest.mark.parametrize(
    ("pattern", "longest"),
    [
        ("Paid social video, campaign variant {0}, impressions (thousands)", 32),
        ("Paid social video, variant {1}, impressions in thousands, region {2} (weekly)", 49),
    ],
)
def test_long_names_stay_distinct_in_plots(pattern, longest):
    names = tuple(pattern.format(k, k % 2, k // 2) for k in range(5))
    result = negdro.analyze(replace(negdro.simulate.chain(), covariates=names).population_moments())
    labels = {
        label.get_text()
        for label in negdro.plot.effects(result, Figure().add_subplot()).get_yticklabels()
    }
    assert len(labels) == 5
    assert max(map(len, labels)) <= longest


@pytest.mark.parametrize("plot", [negdro.plot.risks, negdro.plot.environments])
def test_plots_label_outlier_environments_and_format_ticks_in_full(regions, plot):
    ax = plot(regions, Figure().add_subplot())
    assert {text.get_text() for text in ax.texts} == set(regions.breaking_environments)
    if plot is negdro.plot.risks:
        for text in ax.texts:
            assert text.xy[1] == regions.risks[regions.moments.environments.index(text.get_text())]
        assert "trillion" in ax.yaxis.get_major_formatter()(1e13)


def test_summary_lists_outlier_environments_first(regions):
    lines = regions.summary().split("SD of true slopes")[1].splitlines()[1:10]
    assert {" ".join(line.split()[:2]) for line in lines} == set(regions.breaking_environments)


def test_bidi_overrides_are_escaped_but_spaces_and_joiners_are_not():
    names = ("広告\u3000費用", "هزینه\u200cها", "prix\u00a0net", "a\u202eb", "e")
    result = negdro.analyze(replace(negdro.simulate.chain(), covariates=names).population_moments())
    ax = negdro.plot.effects(result, Figure().add_subplot())
    ticks = " ".join(label.get_text() for label in ax.get_yticklabels())
    for text in (result.summary(), result.to_csv(), ParsedPage(result.to_html()).text, ticks):
        assert [name in text for name in names[:4]] == [True, True, True, False]
        assert r"a\u202eb" in text


def build_trial(family, effects):
    """Each arm has the same errors, so its estimate is exactly its effect."""
    errors = np.random.default_rng(0).logistic(size=200)
    y = np.concatenate([errors + effect for effect in effects.values()])
    return {"arm": np.repeat(list(effects), 200), "y": y > 0 if family == "binomial" else y}


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_each_arm_has_its_own_finding(family):
    table = build_trial(family, {"a": 0, "b": 1.5, "c": 0})
    result = negdro.analyze(table, target="y", randomized="arm")
    expected = {"arm=b": "confirmed", "arm=c": "no_effect_seen"}
    assert (result.verdict, result.findings) == ("identified", {"arm": "confirmed"})
    assert result.table().finding.to_dict() == expected
    assert result.table().cause.tolist() == [True, False]
    assert json.loads(result.to_json())["column_findings"] == expected
    (row,) = (line for line in result.summary().splitlines() if line.startswith("arm=c"))
    assert "no effect seen" in row


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_randomisation_identifies_an_effect_that_is_not_significant(family):
    result = negdro.analyze(build_trial(family, {"a": 0, "b": 0.1}), target="y", randomized="arm")
    assert (result.verdict, result.causes) == ("identified", ())
    assert result.findings == {"arm": "no_effect_seen"}
    summary = " ".join(result.summary().split())
    assert "Randomisation identifies the effect of arm on y" in summary
    assert "(95% interval " in summary
    assert "Causes identified" not in result.to_html()


def test_a_single_treated_cluster_identifies_nothing():
    ward = np.arange(100) // 5
    table = {"ward": ward, "x": ward == 0, "y": np.random.default_rng(0).normal(size=100)}
    result = negdro.analyze(table, target="y", randomized="x", cluster="ward")
    assert result.verdict == "unidentified"
