"""A real S3 server: seaweedfs, which `make install` takes from conda-forge where it can."""

import json
import os
import shutil

from harness import BIN

SEAWEED = shutil.which("weed", path=f"{BIN.parent / 'servers/bin'}{os.pathsep}{os.environ['PATH']}")
KEYS = {"AWS_ACCESS_KEY_ID": "lab-key", "AWS_SECRET_ACCESS_KEY": "s3cret-of-the-lab"}


def seaweed(folder, ip, ports):
    """Return the command of a server that needs KEYS. The first of its eight ports is S3's."""

    def user(name, key, secret, *actions):
        credentials = [{"accessKey": key, "secretKey": secret}]
        return {"name": name, "credentials": credentials, "actions": actions}

    users = [user("lab", *KEYS.values(), "Read", "Write", "List"), user("root", "a", "b", "Admin")]
    (folder / "s3.json").write_text(json.dumps({"identities": users}))
    (folder / "s3").mkdir()
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for kind in ("", ".grpc") for part in parts]
    return [
        *(SEAWEED, "server", "-s3", f"-ip={ip}", f"-ip.bind={ip}", f"-dir={folder}/s3"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        *(f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=50", "-volume.minFreeSpace=0"),
    ]


MAKE_BUCKET = """
import os, time
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="a")
os.environ["AWS_SECRET_ACCESS_KEY"] = "b"
from pyarrow import fs
s3 = fs.S3FileSystem(
    endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1", allow_bucket_creation=True
)
for tries_left in reversed(range(600)):
    try:
        s3.create_dir("lab")
        with s3.open_output_stream("lab/ready") as file:
            file.write(b"1")
        break
    except OSError:
        if not tries_left:
            raise
        time.sleep(0.3)
"""
