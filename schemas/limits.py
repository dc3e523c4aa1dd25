"""Fixed limits on input. Limits that an operator can change are in `settings`."""

MAX_EVENT_BYTES = 1 << 20
MAX_ID_BYTES = 1000
MAX_NESTING_DEPTH = 128
MAX_TEXT_LENGTH = 20_000  # characters; an item's title, description or other text is truncated to this
MAX_LABELS = 1000  # authors, or categories, of one item; members of one attribute
MAX_EMBEDDING_LENGTH = 4096  # values
MAX_ATTRIBUTES = 100  # per item or user
MAX_ATTRIBUTE_NAME_LENGTH = 64  # characters
MAX_ATTRIBUTE_TEXT_LENGTH = 2000  # characters of one string
MAX_ORDER_LINES = 1000  # entries in the `items` of one rating event
MAX_ORDER_ID_BYTES = 200
MAX_VALUE_MAGNITUDE = 1e15
MAX_PROFILE_BYTES = 64 << 10
MAX_VISITORS_PER_YEAR = 10_000  # ids merged into one id, since its latest erasure
MAX_ACCOUNTS_PER_VISITOR = 1000  # ids that one id was merged into or unmerged from, since its latest erasure
MAX_RECENT_VISITORS = 20  # the ids merged into an account last, whose impressions count as the account's
MAX_MERGE_DEPTH = 32  # the longest chain of merges that is followed when ranking
MAX_IMPRESSION_ITEMS = 100  # per impression; later items, and those beyond MAX_IMPRESSION_BODY_BYTES, are dropped
MAX_IMPRESSION_BODY_BYTES = 8000
MAX_IMPRESSION_LOG_SLOTS = 1000  # items shown, per user
MAX_IMPRESSION_LOG_BYTES = 32 << 10  # per user
MAX_PLACEMENT_NAME_LENGTH = 100  # characters of an impression's list or variant
DOMAIN_PATTERN = r"[a-z0-9_-]{1,64}"
MAX_RATING_MAGNITUDE = 1e9
WEIGHT_RANGE = 1e-30, 1e30  # minimum and maximum; sums of weights fit a float32
MAX_DEAD_LETTER_BYTES = 16 << 20
