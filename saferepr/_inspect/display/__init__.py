"""Object to text, without launching anything on a dead device."""
