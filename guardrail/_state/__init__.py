"""Where the numbers live: in this process, or in a file that a server's workers share."""
