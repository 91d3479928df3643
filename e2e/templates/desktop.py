"""Drives a desktop with E2B's SDK, prints what it saw, and leaves the live view running."""
import json

from e2b_desktop import Sandbox

desktop = Sandbox.create(timeout=3600)
desktop.move_mouse(300, 200)
desktop.stream.start(require_auth=True)
seen = {
    "size": desktop.get_screen_size(),
    "pointer": desktop.get_cursor_position(),
    "png": desktop.screenshot().hex(),
    "url": desktop.stream.get_url(auth_key=desktop.stream.get_auth_key()),
}
print(json.dumps(seen))
