"""Takes for ever to import."""

import time

time.sleep(600)  # line: stuck_import
