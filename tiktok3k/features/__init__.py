"""Per-clip features, such as embeddings, tags, captions and scores, and the plugins that extract them."""
