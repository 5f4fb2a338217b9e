-- Converts the lines "Data: results/<chapter>/<name>.csv" that a cell prints into links after it.
-- Quarto would treat Markdown output as a subfigure.
function Div(cell)
  if not cell.classes:includes("cell") then return end
  local links = pandoc.Inlines({})
  local function collect_link(path, name)
    links:extend({#links == 0 and "Data: " or ", ", pandoc.Link(name, "../" .. path)})
    return ""
  end
  cell.content = cell.content:filter(function(output)
    if not (output.t == "Div" and output.classes:includes("cell-output-stdout")) then return true end
    local printed = output.content[1]
    printed.text = printed.text:gsub("Data: (results/%S+/(%S+%.csv))\n?", collect_link)
    return printed.text ~= ""
  end)
  if #links == 0 then return end
  cell.content:insert(pandoc.Para(pandoc.Span(links, {class = "download"})))
  return cell
end
