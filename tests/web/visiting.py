"""A client for `stocktake web` that follows no redirect and keeps no cookie."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlencode

from stocktake.local.children import Child
from stocktake.local.home import HOST, free_port
from tests.support import wait_until

# A formula, an attribute breakout, an element, a template and a mark that reverses text, in 31 bytes.
HOSTILE = "=\"'><img src=x id=h>{{7*7}}\u202e"


class Site:
    def __init__(self, stack, *options, env=None, ready_page="/readyz"):
        self.stack, self.port = stack, free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.process = stack.spawn("web", "--listen", f"{HOST}:{self.port}", *options, env=env)
        probe = Child("web", None, self.port, self.url, ready_page=ready_page)
        wait_until(lambda: self.process.poll() is not None or probe.is_ready(), 180)
        assert self.process.poll() is None, self.process.log.read_text()

    def token(self, *tenants, name="test"):
        scope = [f"--tenant={tenant}" for tenant in tenants] or ["--all-tenants"]
        return self.stack.run("token", "create", name, *scope).stdout.strip()

    def get(self, path, token=None, headers=None, method="GET", **query):
        headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=120)) as connection:
            connection.request(method, f"{path}?{urlencode(query)}" if query else path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def api(self, path, token, **query):
        response = self.get(f"/api/v1{path}", token, **query)
        assert response.status == 200, response.text
        return json.loads(response.text)
