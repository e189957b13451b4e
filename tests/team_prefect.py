"""A Prefect server of the user's own: Prefect's stock application, with a password, behind a gateway with TLS."""

import base64
import os
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from stepwell.processes.supervisor import Service

AUTH, KEY, HEADERS = "team:hunter2", "pnu_hunter3", {"X-Team": "hunter4"}


def _serve(folder, port):
    import uvicorn
    from prefect.server.api.server import create_app
    from starlette.responses import JSONResponse, Response

    app = create_app(final=True)

    async def gateway(scope, receive, send):
        """Wants a header of its own, and takes an API key in place of the password, as Prefect Cloud does."""
        if scope["type"] != "lifespan":
            headers = dict(scope["headers"])
            if headers.get(b"x-team") != HEADERS["X-Team"].encode():
                return await Response(status_code=403)(scope, receive, send)
            if b"x-claim-version" in headers and scope["path"] == "/api/admin/version":
                return await JSONResponse(headers[b"x-claim-version"].decode())(scope, receive, send)
            if headers.get(b"authorization") == f"Bearer {KEY}".encode():
                headers[b"authorization"] = b"Basic " + base64.b64encode(AUTH.encode())
            scope["headers"] = list(headers.items())
        return await app(scope, receive, send)

    tls = {"ssl_certfile": f"{folder}/cert.pem", "ssl_keyfile": f"{folder}/key.pem"}
    uvicorn.run(gateway, host="127.0.0.1", port=int(port), log_level="warning", **tls)


class TeamPrefect:
    def __init__(self, folder, port):
        self.folder, self.port, self.certificate = folder, port, folder / "cert.pem"
        self.ui, self.url = f"https://127.0.0.1:{port}", f"https://127.0.0.1:{port}/api"
        self.settings = {
            "PREFECT_API_URL": self.url,
            "PREFECT_API_AUTH_STRING": AUTH,
            "PREFECT_API_SSL_CERT_FILE": str(self.certificate),
            "PREFECT_CLIENT_CUSTOM_HEADERS": '{"X-Team": "hunter4"}',
        }

    @contextmanager
    def running(self):
        openssl = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=team"
        openssl += " -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(openssl.split(), cwd=self.folder, check=True, capture_output=True)
        env = os.environ | {
            "PREFECT_HOME": str(self.folder),
            "PREFECT_SERVER_API_AUTH_STRING": AUTH,
            "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_UI_ENABLED": "false",
        }
        command = [sys.executable, "-P", __file__, str(self.folder), str(self.port)]
        with Service("The team's Prefect", command, env, self.folder / "log", grace_s=0) as service:
            service.wait_until(self._is_up)
            yield self

    def api(self, path, **body):
        trusted = ssl.create_default_context(cafile=self.certificate)
        options = {"headers": HEADERS, "auth": tuple(AUTH.split(":")), "verify": trusted, "timeout": 60}
        for _ in range(20):  # 503 is how a stock server says that its database is busy
            response = httpx.post(f"{self.url}/{path}", json=body, **options)
            if response.status_code != 503:
                break
        return response.raise_for_status().json()

    def _is_up(self):
        with suppress(httpx.HTTPError):
            return self.api("flows/count") == 0


if __name__ == "__main__":
    _serve(*sys.argv[1:])
