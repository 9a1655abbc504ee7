"""A stand-in for an inference server, which takes new weights from a trainer. configs/roles.yaml starts both."""

import io
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

model = torch.nn.Linear(4, 1)


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self) -> None:
        model.load_state_dict(torch.load(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))))
        print(
            f"serving the weights of step {self.path[1:]}, which answer {model(torch.ones(4)).item():.2f}", flush=True
        )
        self.send_response_only(204)
        self.end_headers()


HTTPServer((os.environ["RSRUN_ROLE_SERVER_ADDR"], int(os.environ["PORT"])), Handler).serve_forever()
