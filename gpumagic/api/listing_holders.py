"""Who holds memory now."""

from contextlib import closing

from gpumagic.api.failures import keeps_nothing_on_failure
from gpumagic.capture.gpu.live_reader import LiveReader
from gpumagic.diagnose.holder_list import list_holders, list_host_holders
from gpumagic.display.holders import Holders
from gpumagic.internals import collector, cuda
from gpumagic.record.gaps import faults_ignored
from gpumagic.record.live import Dial
from gpumagic.record.report import HOST
from gpumagic.retention.take_census import take_census
from gpumagic.workspace import Workspace


@keeps_nothing_on_failure
def holders() -> Holders:
    """Who holds tensor memory now, by the path that you would type."""
    return holders_in(Workspace.of_caller())


def holders_in(workspace: Workspace) -> Holders:
    with collector.collector_paused():
        census = take_census(workspace.roots(), cuda.live_blocks(), with_host=True)
    gpus: list[Dial] = []
    with faults_ignored(), closing(LiveReader()) as reader:
        gpus = [dial for dial in reader.read() if dial.name != HOST]
    return Holders(list_holders(census), list_host_holders(census), gpus, census.gaps)
