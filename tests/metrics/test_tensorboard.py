import subprocess
import sys

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from jaxrl.metrics import tensorboard


def test_the_bytes_are_those_that_tensorboardx_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard.time, "time", lambda: 12.5)
    metrics = {"zero": 0, "größe": -1.5, "huge": 1e300, "unknown": float("nan")}
    values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
    writer = RecordWriter(str(tmp_path / "theirs"))
    for fields in (
        {"file_version": "brain.Event:2"},
        {"step": 3, "session_log": SessionLog(status=SessionLog.START)},
        {"step": 2**40, "summary": Summary(value=values)},
    ):
        writer.write(Event(wall_time=12.5, **fields).SerializeToString())
    writer.close()
    ours = tensorboard.start(3) + tensorboard.scalars(2**40, metrics)
    assert ours == (tmp_path / "theirs").read_bytes()


def test_training_does_not_import_pytorch():
    program = "import sys, jaxrl.run.loop; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
