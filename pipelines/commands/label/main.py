"""Start the labelling page's server, and run it until Ctrl-C."""

import errno
import webbrowser

from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.commands.invocation import Invocation
from pipelines.commands.label.server import LabelServer
from pipelines.errors import UsageError


def serve_labelling_page(invocation: Invocation) -> None:
    """Serve the labelling page for the imported episodes of the run directory."""
    config, run_directory = invocation.config.label, invocation.run_directory
    if not (store := ImportedEpisodeStore.find_in(run_directory)):
        raise UsageError(
            f"run_dir must have imported episodes, got {run_directory}: run `latentcbf import source=PATH` first"
        )
    store.list_metadata()  # reports a damaged file in the terminal instead of the browser
    try:
        server = LabelServer(store, config.port, config.recovery)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        cause = "another program is using" if error.errno == errno.EADDRINUSE else "this user may not open"
        raise UsageError(
            f"label.port must be a free port, got {config.port}, which {cause}: give another label.port, or "
            "label.port=0 to select a free one"
        ) from None
    with server:
        print(f"Label at {server.url}\nEach label is saved immediately. Ctrl-C stops.", flush=True)
        if config.browser:
            webbrowser.open(server.url)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            print(f"\nThe labels are in {store.labels_path}")
