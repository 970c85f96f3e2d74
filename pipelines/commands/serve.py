"""`latentcbf serve`: filter the action chunks that an openpi policy server sends to its clients."""

from contextlib import suppress

from latentcbf.filter import SafetyFilter
from latentcbf.integrations.openpi import FilterProxy, validate_upstream
from pipelines.commands.filter_source import load_checkpoint
from pipelines.commands.invocation import Invocation
from pipelines.errors import UsageError, wrap_usage_errors


def serve_filter(invocation: Invocation) -> None:
    """Run the proxy until Ctrl-C."""
    config = invocation.config.serve
    with wrap_usage_errors():
        validate_upstream(config.upstream)
        proxy = FilterProxy(SafetyFilter(load_checkpoint(invocation), log=config.log), config)
    try:
        server = proxy.create_server()
    except OSError as error:
        raise UsageError(f"cannot listen at serve.host={config.host} serve.port={config.port}: {error}") from error
    with server, suppress(KeyboardInterrupt):
        host = f"[{config.host}]" if ":" in config.host else config.host
        print(f"Listening at ws://{host}:{server.socket.getsockname()[1]}; Ctrl-C stops the proxy", flush=True)
        server.serve_forever()
