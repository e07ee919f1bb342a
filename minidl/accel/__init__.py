"""Ways to reach the same results sooner. `MINIDL_ACCEL=0` switches them all off.

`rules.py` is the table of ops that run fused, and `fusion.py` applies it at the hook.
`updates.py` speeds up an optimizer's step. `capturing/` replays a whole step on the GPU.
"""

import os

enabled = os.environ.get("MINIDL_ACCEL") != "0"
