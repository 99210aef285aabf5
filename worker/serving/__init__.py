"""A loaded model as the shard runner sees it: requests in, response bodies out."""
