"""A loopback bucket that wants a current token, and the services of AWS and Google that give those out."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

from support.object_server import ObjectServer

_EXPIRED = (
    b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>ExpiredToken</Code><Token-0>%b</Token-0></Error>'
)


class IdentityServer(ObjectServer):
    """Tokens are good for `lifetime_s`. `expire` stands for that time passing."""

    lifetime_s = 45
    container_token = None
    """What a container must send to get credentials."""
    _generation = 1

    @property
    def token(self):
        return f"secret-token-{self._generation}"

    def expire(self):
        self._generation += 1

    def expiry(self):
        return datetime.now(UTC) + timedelta(seconds=self.lifetime_s)

    def aws_credentials(self):
        """As a `credential_process` and a container's agent give them."""
        keys = {"Version": 1, "AccessKeyId": "lent", "SecretAccessKey": "lent-secret"}
        return keys | {"SessionToken": self.token, "Token": self.token, "Expiration": self._until()}

    def _until(self):
        return self.expiry().strftime("%Y-%m-%dT%H:%M:%SZ")

    def respond(self, request):
        answer = self._identity(request, dict(parse_qsl(request.body.decode())))
        if isinstance(answer, dict):
            return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()
        if answer:
            return answer
        if (bearer := request.headers.get("authorization", "")).startswith("Bearer"):
            return super().respond(request) if bearer == f"Bearer {self.token}" else (401, {}, b"")
        token = request.headers.get("x-amz-security-token") or request.headers.get("x-amz-s3session-token")
        if token == self.token:
            return super().respond(request)
        return (400, {}, _EXPIRED % token.encode()) if token else (403, {}, b"")

    def _identity(self, request, form):
        headers = request.headers
        if (action := form.get("Action", "")).startswith("AssumeRole"):
            fields = "".join(f"<{key}>{value}</{key}>" for key, value in self.aws_credentials().items())
            result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
            return 200, {}, f"<{action}Response>{result}</{action}Response>".encode()
        if "session" in request.query:
            fields = "".join(f"<{key}>{value}</{key}>" for key, value in self.aws_credentials().items())
            return (
                200,
                {},
                f"<CreateSessionResult><Credentials>{fields}</Credentials></CreateSessionResult>".encode(),
            )
        if request.path == "/container":
            is_allowed = headers.get("authorization") == self.container_token
            return self.aws_credentials() if is_allowed else (401, {}, b"")
        if request.path == "/federation/credentials":
            if headers.get("x-amz-sso_bearer_token") != "logged-in":
                return 401, {"x-amzn-ErrorType": "UnauthorizedException"}, b"{}"
            keys = {"accessKeyId": "lent", "secretAccessKey": "lent-secret", "sessionToken": self.token}
            return {"roleCredentials": keys | {"expiration": int(self.expiry().timestamp() * 1000)}}
        if request.path in ("/v1/token", "/source/token"):
            if form.get("subject_token") == "revoked":
                return 400, {}, b'{"error": "invalid_grant"}'
            token = self.token if request.path == "/v1/token" else "the-source-token"
            return {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime_s}
        if request.path.endswith(":generateAccessToken"):
            if headers.get("authorization") != "Bearer the-source-token":
                return 403, {}, b"{}"
            return {"accessToken": self.token, "expireTime": self._until()}
        return None
