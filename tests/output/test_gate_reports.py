import pytest
from selenium.webdriver.common.by import By

from cudagate.cuda.arch import Arch
from cudagate.testing.results import CaseResult, CaseStatus
from support.fixtures.browser import launch_chromium
from support.fixtures.releases import PY37, PY38, Project

INJECTION_PAYLOAD = (
    "<img src=x onerror=\"document.title='run'\"></pre><script>alert(1)<script> & [red]é"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with launch_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def project(tmp_path):
    """A project in which sm_80 is covered by PTX and Python 3.9 is optional."""
    settings = {"python": ["3.7", "3.8", "3.9"], "archs": ["sm_35", "sm_75", "sm_80"]}
    optional_cells = [{"python": "3.9", "reason": "no toolkit"}]
    project = Project.create(tmp_path, optional=optional_cells, **settings).build_and_test()
    project.write_results(
        project.get_artifact_path(), [Arch(75)], hardware=True, log="a log from a real GPU"
    )
    return project


@pytest.fixture
def open_report(cli, project, browser):
    def run_gate_and_open_report():
        run = cli("gate", "--matrix", project.matrix)
        browser.get("about:blank")
        browser.get((project.results / "report.html").as_uri())
        return run

    return run_gate_and_open_report


def select_elements(root, selector):
    return root.find_elements(By.CSS_SELECTOR, selector)


def read_grid(browser):
    rows = select_elements(browser, "#grid tbody tr")
    return [
        [" ".join(cell.text.split()) for cell in select_elements(row, "th, td")] for row in rows
    ]


def click_cell(browser, row, column):
    """Click the grid cell at `row` and `column`, and return the text of the opened panel."""
    select_elements(select_elements(browser, "#grid tbody tr")[row], "a")[column].click()
    (panel,) = (panel for panel in select_elements(browser, ".panel") if panel.is_displayed())
    return panel.text


@pytest.mark.network
@pytest.mark.toolchain
def test_the_grid_shows_each_status_as_text_and_color(open_report, browser):
    open_report()

    assert (
        select_elements(browser, "h1")[0].text == "✓ PASSED: demo 1.0 build 0, 2 artifacts, staged"
    )
    assert read_grid(browser) == [
        [f"{PY37} conda", "✓ emulated native", "✓ hardware native", "✓ emulated jit"],
        [f"{PY38} conda", "✓ emulated native", "✓ emulated native", "✓ emulated jit"],
        ["cuda102_py39 conda", "optional, not built: no toolkit"],
    ]
    emulated_cell, hardware_cell, jit_cell = select_elements(browser, "#grid td")[:3]
    assert emulated_cell.value_of_css_property("background") != hardware_cell.value_of_css_property(
        "background"
    )
    assert jit_cell.value_of_css_property("border-bottom-style") == "dashed"


@pytest.mark.network
@pytest.mark.toolchain
def test_clicking_a_grid_cell_shows_its_log(open_report, browser):
    open_report()

    assert "a log from a real GPU" not in select_elements(browser, "body")[0].text
    assert "a log from a real GPU" in click_cell(browser, 0, 2)
    assert "py38" in click_cell(browser, 1, 1)
    select_elements(browser, ".panel:target .close")[0].click()
    assert not any(panel.is_displayed() for panel in select_elements(browser, ".panel"))


@pytest.mark.network
@pytest.mark.toolchain
def test_clicking_a_blocked_grid_cell_shows_its_findings(project, open_report, browser):
    project.add_tested_artifact(PY37, stale=True)
    project.get_artifact_path(PY38).unlink()

    open_report()

    assert read_grid(browser)[0][1:3] == ["✗ blocked partial", "✓ emulated native"]
    assert read_grid(browser)[1][1] == "✗ missing"
    assert "kernel-coverage" in select_elements(browser, "#reasons")[0].text
    panel_text = click_cell(browser, 0, 1)
    assert all(
        term in panel_text for term in ("kernel-coverage", "total", "Users would see", "Fix")
    )
    assert "was not built" in click_cell(browser, 1, 1)


@pytest.mark.network
@pytest.mark.toolchain
def test_the_report_is_self_contained_and_fits_a_narrow_viewport(open_report, browser):
    open_report()
    links = browser.execute_script(
        "return [...document.querySelectorAll('[href]')].map(a => a.getAttribute('href'))"
    )

    assert links and all(len(select_elements(browser, link)) == 1 for link in links)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert select_elements(browser, "script, link, [src]") == []
    browser.set_window_size(500, 800)
    overflow = browser.execute_script("return document.documentElement.scrollWidth - innerWidth")
    browser.set_window_size(1280, 900)
    assert overflow <= 0


@pytest.mark.network
@pytest.mark.toolchain
def test_untrusted_text_is_escaped(project, open_report, browser):
    project.update_matrix(optional=[{"python": "3.9", "reason": INJECTION_PAYLOAD}])
    artifact = project.add_tested_artifact(stale=True, member=f"demo/{INJECTION_PAYLOAD}.so")
    failure = CaseResult(
        name=f"{INJECTION_PAYLOAD}\x1b[2J\nPASSED",
        status=CaseStatus.FAILED,
        detail=INJECTION_PAYLOAD,
    )
    fields = {
        "tests": (failure,),
        "log": f"{INJECTION_PAYLOAD}\x00\udc80",
        "runner": INJECTION_PAYLOAD,
    }
    project.write_results(artifact, [Arch(35)], status=CaseStatus.FAILED, **fields)
    (project.dist / "<b onclick=x>.whl").write_text("")

    run = open_report()

    assert select_elements(browser, "img, script, [onerror], [onclick]") == []
    assert browser.title.startswith("BLOCKED")
    assert INJECTION_PAYLOAD in read_grid(browser)[2][1]
    assert "<b onclick=x>.whl" in select_elements(browser, "#reasons")[0].text
    assert f"{INJECTION_PAYLOAD}\\x00\\udc80" in click_cell(browser, 0, 1)
    assert INJECTION_PAYLOAD in run.out
    assert "\x1b" not in run.out and "\nPASSED" not in run.out


@pytest.mark.network
@pytest.mark.toolchain
def test_a_long_log_keeps_its_start_and_end(project, cli):
    project.write_results(
        project.get_artifact_path(), [Arch(35)], log=f"first{'.' * 5_000_000}last"
    )
    cli("gate", "--matrix", project.matrix, "--report", project.directory / "out/gate.html")

    page = (project.directory / "out/gate.html").read_text()

    assert len(page) < 300_000
    assert "first..." in page and "...last" in page and "characters omitted" in page


@pytest.mark.network
@pytest.mark.toolchain
def test_the_terminal_ends_with_the_table_the_build_strings_and_the_verdict(project, cli):
    run = cli("gate", "--matrix", project.matrix)

    lines = [" ".join(line.split()) for line in run.out.splitlines()]
    assert lines[:3] == ["cell sm_35 sm_75 sm_80", f"{PY37} emulated hardware emulated", "jit"]
    assert "cuda102_py39: no toolkit" in lines
    assert f"demo=1.0={project.get_cell(PY38).build_string}" in lines
    assert (run.code, lines[-1]) == (0, "PASSED: demo 1.0 build 0, 2 artifacts, staged")


@pytest.mark.network
@pytest.mark.toolchain
def test_a_requirement_that_several_wheels_share_is_listed_once(tmp_path, cli):
    project = Project.create(tmp_path, formats=["conda", "wheel"])

    run = cli("gate", "--matrix", project.build_and_test().matrix)

    specs = [line.strip() for line in run.out.splitlines() if line.startswith("  demo=")]
    assert [spec.startswith("demo==") for spec in specs] == [False, False, True]


@pytest.mark.network
@pytest.mark.toolchain
def test_a_blocked_release_prints_no_verified_build_string(project, cli):
    project.get_artifact_path(PY38).unlink()

    run = cli("gate", "--matrix", project.matrix)

    assert "Verified" not in run.out
    assert f"fix: run `cudagate build --only {PY38}`" in run.out
    assert (run.code, run.out.splitlines()[-1]) == (1, "BLOCKED: demo 1.0 build 0, for 1 reason")


def test_many_archs_are_split_across_tables_without_truncation(tmp_path, cli):
    project = Project.create(tmp_path, cuda="12.9", archs=["sm_50..sm_121"])

    run = cli("gate", "--matrix", project.matrix)

    headers = [line.split()[1:] for line in run.out.splitlines() if line.startswith("cell")]
    assert len(headers) > 1
    assert [name for header in headers for name in header] == [
        arch.sm for arch in project.plan.archs
    ]
