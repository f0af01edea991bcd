switch("threads", "on")
