"""What users write: immutable, validated once, and never read from a slow source per request."""
