"""Users' functions run in worker processes, which unlike threads can be killed if they overrun."""
