"""An fsspec file system that Hadoop does not know. Like an object store, it has no folders."""

from pathlib import Path

import fsspec

from horovod.spark.common.store import Store


class Bucket(fsspec.AbstractFileSystem):
    protocol = "bucket"

    def _object(self, path):
        return Path(self.storage_options["disk"], self._strip_protocol(path).replace("/", "|"))

    def _open(self, path, mode="rb", **options):
        return open(self._object(path), mode)

    def ls(self, path, detail=True, **options):
        path, entries = self._strip_protocol(path), {}
        for file in Path(self.storage_options["disk"]).iterdir():
            key = file.name.replace("|", "/")
            if key == path or key.startswith(f"{path}/"):
                name = "/".join(key.split("/")[: path.count("/") + 2])
                kind = "file" if name == key else "directory"
                entries[name] = {"name": name, "type": kind, "size": file.stat().st_size}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values() if detail else entries)

    def cp_file(self, source, target, **options):
        self._object(target).write_bytes(self._object(source).read_bytes())

    def _rm(self, path):
        self._object(path).unlink()


def store_on(disk):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return Store.create("bucket://team/digits", storage_options={"disk": str(disk)})
