"""What the families' readers share: finding data, reading files, and making splits and buckets."""
