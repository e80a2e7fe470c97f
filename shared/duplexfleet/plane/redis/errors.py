"""The one error that the plane raises when Redis fails."""

import re

from redis.exceptions import NoPermissionError, ResponseError

from duplexfleet.errors import Code, FleetError

# Redis reports an ACL's refusal inside a script as the script's own error, in one of these ways.
_ACL_ERROR = re.compile("The user executing the script|ACL failure in script")


class RedisUnavailableError(FleetError):
    """Redis did not answer, or answered with an error. `__cause__` tells which."""

    def __init__(self, message: str = "the fleet cannot reach Redis; try again shortly") -> None:
        super().__init__(Code.REDIS_UNAVAILABLE, message)

    @property
    def refusal(self) -> str | None:
        """Redis's own words, if it answered with an error rather than not at all."""
        return str(self.__cause__) if isinstance(self.__cause__, ResponseError) else None

    @property
    def is_about_access(self) -> bool:
        """Whether an ACL forbids the command."""
        is_in_script = bool(_ACL_ERROR.search(self.refusal or ""))
        return is_in_script or isinstance(self.__cause__, NoPermissionError)

    @property
    def is_about_data(self) -> bool:
        """Whether the command failed on the keys that it touched, so that waiting cannot help."""
        refusal = self.refusal or ""
        is_script_error = type(self.__cause__) is ResponseError and "@user_script" in refusal
        return "WRONGTYPE" in refusal or (is_script_error and not self.is_about_access)
