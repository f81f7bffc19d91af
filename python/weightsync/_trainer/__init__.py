"""The trainer's API: the publisher, its reports, and the callbacks for trainer libraries."""
