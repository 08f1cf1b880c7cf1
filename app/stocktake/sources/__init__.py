"""Where records come from: this machine, and files that other tools wrote."""
