import horovod


def test_version_is_the_api_level():
    assert horovod.__version__ == "0.28.1"
