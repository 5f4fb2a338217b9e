from .cache import cached as cached
from .extensions import load_function as load_function
from .extensions import load_tables as load_tables
from .grids import grid as grid
from .markup import get_display_name as get_display_name
from .markup import listed as listed
from .markup import span as span
from .page import open_page as open_page
