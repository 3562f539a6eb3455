"""Hard DTW of one query with many candidates, a candidate in each vector lane."""
