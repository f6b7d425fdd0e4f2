"""One trainer and many replicas, each on a host of its own behind a limited link."""
