import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import require


@pytest.fixture(scope="module")
def spark_settings():
    """A module overrides this to add to the cluster's configuration."""
    return {}


@pytest.fixture(scope="module")
def spark(spark_settings, tmp_path_factory):
    """A SparkSession on loopback, with two executors of two slots each."""
    found = importlib.util.find_spec("pyspark")
    require(found and shutil.which("java"), "PySpark and Java, which scripts/test --all installs")
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    # A local cluster keeps its executors' directories in Spark's home.
    home = tmp_path_factory.mktemp("spark")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(found.origin).with_name(name))
    scala = next(home.glob("jars/scala-library-*.jar")).stem.rpartition("-")[2]
    variables = {
        "SPARK_HOME": home,
        "SPARK_SCALA_VERSION": scala.rpartition(".")[0],
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "SPARK_LOCAL_DIRS": home / "scratch",
        "PYSPARK_PYTHON": sys.executable,
        # These machines are too short-lived to repay the optimising compiler.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    settings = {
        "spark.master": "local-cluster[2,2,1024]",
        "spark.default.parallelism": "4",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.warehouse.dir": os.fspath(home / "warehouse"),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.master.rest.enabled": "false",
        **spark_settings,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        builder = SparkSession.Builder()
        for name, value in settings.items():
            builder.config(name, value)
        session = builder.getOrCreate()
        gateway = SparkContext._gateway
        try:
            yield session
        finally:
            session.stop()
            gateway.shutdown()
            gateway.proc.stdin.close()
            gateway.proc.wait(60)
            SparkContext._gateway = SparkContext._jvm = None
