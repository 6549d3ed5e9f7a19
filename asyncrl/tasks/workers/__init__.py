"""Users' functions in worker processes. A call that overruns is killed, as no thread can be."""
