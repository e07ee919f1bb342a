"""Ways to reach the same results sooner. `MINIDL_ACCEL=0` switches them all off.

`fusion.py` puts ops off at the hook, and runs them together as the ops in `fused_ops.py`.
`updates.py` speeds up an optimizer's step. `capturing/` replays a whole step without its Python.
"""

import os

enabled = os.environ.get("MINIDL_ACCEL") != "0"
