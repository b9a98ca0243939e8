"""One file for each family of fixes. A rule offers a change only where its preconditions were seen to hold."""
