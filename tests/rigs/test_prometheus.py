"""A real Prometheus scrapes a job, with the shipped rules, and answers the dashboard's queries."""

import json
import socket
import urllib.parse
import urllib.request

from harness import ROOT, RSRUN, run, shell, started, wait_until
from prerequisites import require_installed

MONITORING = ROOT / "configs/monitoring"


def tool(name):
    return require_installed(ROOT / ".tools/prometheus/usr/bin" / name, "Prometheus")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_promtool_accepts_the_rules_and_the_metrics(tmp_path):
    run(tool("promtool"), "check", "rules", MONITORING / "alerts.yaml")
    run(RSRUN, f"--metrics={tmp_path}/job.prom", *shell("sleep 3.5"))
    run(tool("promtool"), "check", "metrics", input=(tmp_path / "job.prom").read_text())


def test_prometheus_scrapes_a_job_and_an_alert_fires(tmp_path):
    target, web = (f"127.0.0.1:{free_port()}" for _ in range(2))
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "rsrun", "static_configs": [{"targets": [target]}]}],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(settings))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        answer = json.load(opener.open(f"http://{web}/api/v1/query?query={urllib.parse.quote(expression)}"))
        return answer["data"]["result"]

    def has_samples(expression):
        try:
            return bool(query(expression))
        except OSError:
            return False

    fails_thrice = f"until [ -e {tmp_path}/fail -a $TORCHELASTIC_RESTART_COUNT -lt 3 ]; do sleep 0.1; done; exit 1"
    flags = ["--rdzv-id=scraped", f"--metrics={target}", "--nproc-per-node=2", "--max-restarts=3"]
    prometheus = [tool("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={web}"]
    with started(*prometheus, cwd=tmp_path, stderr=None), started(RSRUN, *flags, *shell(fails_thrice)):
        wait_until(lambda: has_samples('rsrun_rank_memory_bytes{job_id="scraped",rank="1"}'), "the job is scraped")
        assert not query("ALERTS")
        (tmp_path / "fail").touch()
        wait_until(lambda: has_samples('ALERTS{alertname="JobKeepsFailing",alertstate="firing"}'), "the alert fires")
        for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
            expression = panel["targets"][0]["expr"].replace("$job_id", "scraped")
            # The ranks are shells, which have neither.
            if "gpu" in expression or "collectives" in expression:
                assert query(expression) == []
            else:
                wait_until(lambda expression=expression: has_samples(expression), f"{expression} has samples")
