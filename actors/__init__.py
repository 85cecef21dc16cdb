"""What each kind of actor decides."""
