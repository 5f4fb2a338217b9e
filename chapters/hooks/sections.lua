-- Removes each level-2 section in which `page.show_section` has printed MESSAGE.
local MESSAGE = "This section has no results under these parameters."

local function has_message(block)
  local is_found = false
  pandoc.Div({block}):walk({CodeBlock = function(output)
    is_found = is_found or output.text:find(MESSAGE, 1, true) ~= nil
  end})
  return is_found
end

function Pandoc(document)
  local kept, section, is_empty = pandoc.Blocks({}), pandoc.Blocks({}), false
  local function close_section()
    if not is_empty then kept:extend(section) end
    section, is_empty = pandoc.Blocks({}), false
  end
  for _, block in ipairs(document.blocks) do
    -- Quarto appends hidden blocks with the page's navigation, which belong to no section.
    local is_hidden = block.t == "Div" and block.classes:includes("hidden")
    if is_hidden or block.t == "Header" and block.level <= 2 then close_section() end
    section:insert(block)
    is_empty = is_empty or block.t == "Div" and has_message(block)
  end
  close_section()
  document.blocks = kept
  return document
end
