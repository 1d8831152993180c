"""Declaring: the decorator and the job object."""
