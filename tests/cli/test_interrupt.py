import signal
import subprocess
import sys

import pytest

from support.fixtures.channels import DirectoryServer
from support.fixtures.servers import wait_until


@pytest.mark.parametrize(
    "arguments",
    [["verify", "{}/ops.whl"], ["doctor", "--machine=A100:550", "--image", "{}/ops"]],
    ids=["verify", "image"],
)
def test_ctrl_c_ends_a_command_that_waits_for_a_stalled_server(tmp_path, arguments):
    with DirectoryServer(tmp_path) as server:
        server.responses[""] = "stall"
        argv = [sys.executable, "-m", "cudagate", *(word.format(server.url) for word in arguments)]
        with subprocess.Popen(argv, stderr=subprocess.PIPE) as process:
            wait_until(lambda: server.requests, lambda: "a request")
            process.send_signal(signal.SIGINT)
            try:
                assert process.wait(20) == 130  # the server stalls for 30 s
            finally:
                process.kill()
