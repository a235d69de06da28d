"""Reading and writing table files. The subpackage `cohorts` builds cohorts from them."""
