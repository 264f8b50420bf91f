"""A refusal, in the form of the OpenAI API."""

from starlette.responses import JSONResponse

from dssd.errors import InputError


class ApiError(InputError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": str(self), "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))
