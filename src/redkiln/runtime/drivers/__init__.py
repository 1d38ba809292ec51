"""What differs between devices. A driver checks nothing: the layer above has applied the rules."""
