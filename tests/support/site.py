"""A real worker that serves the generated sample, for tests of the read paths."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlencode

from tests.support.stack import Stack
from tests.support.workload import get_sample
from warmstart.sample import COLD_START_USER


class Site(Stack):
    """Shared between tests, so each test must modify only its own users and items."""

    def start(self):
        self.items = {item.item_id: item for item in get_sample().items}
        self.worker = self.start_worker("--demo")
        self.url = f"http://{self.worker.address}"
        return self.publish_ratings(
            *(rating for rating in get_sample().ratings if rating.user_id == COLD_START_USER)
        ).wait_until_idle()

    def send_request(self, path, body=None):
        """Return the status and JSON response of a GET, or of a POST if `body` is given."""
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with closing(http.client.HTTPConnection(self.worker.address, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, payload, {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert response.status != 500, self.worker.read_log()
            return response.status, json.load(response)

    def get_json(self, route, **parameters):
        """Return the JSON response of GET /v1/`route`, which must have status 200."""
        status, response = self.send_request(f"/v1/{route}?{urlencode(parameters, doseq=True)}")
        assert status == 200, response
        return response
